"""`draftline train` runs the trainer alone, as the stack's trainer, or as one rank of a cluster."""

from contextlib import nullcontext

from draftline.config import Config
from draftline.errors import DraftlineError
from draftline.jobs.defaults import volume_dir
from draftline.system.liveness import LivenessLock


def train(config: Config, paired: bool) -> None:
    # The lock is taken before the slow imports, because the server waits for it.
    with LivenessLock(volume_dir(config), "trainer").held() if paired else nullcontext():
        from draftline.data.inputs import Reader
        from draftline.hidden_states.sources import LaunchMode
        from draftline.launch.admission import admit, keep_kernels
        from draftline.launch.cluster import Cluster
        from draftline.launch.pipeline import launch

        keep_kernels(config)
        if (cluster := Cluster.join()) and cluster.rank > 0:
            cluster.follow()
            return
        serving: LaunchMode = "paired" if paired else "foreign"
        try:
            job, placement = admit(config, serving, reader := Reader(config))
            launch(reader.read(job), placement, serving, cluster)
        except DraftlineError as error:
            if cluster:
                cluster.announce(error)
            raise
