"""`draftline train`: alone, as the stack's trainer, or as one of a cluster."""

from contextlib import nullcontext

from draftline.config import Config
from draftline.errors import DraftlineError
from draftline.run.beacon import Beacon
from draftline.run.job import volume_dir


def train(config: Config, paired: bool) -> None:
    with Beacon(volume_dir(config), "trainer").lit() if paired else nullcontext():  # before the slow imports
        from draftline.train.admission import Serving, admit
        from draftline.train.cluster import Cluster
        from draftline.train.launch import launch

        if (cluster := Cluster.join()) and cluster.rank > 0:
            cluster.follow()
            return
        serving: Serving = "paired" if paired else "foreign"
        try:
            launch(*admit(config, serving), serving, cluster)
        except DraftlineError as error:
            if cluster:
                cluster.announce(str(error))
            raise
