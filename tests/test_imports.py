"""`make lint` finds an import circle among the children of a package, but not one through its own `__init__.py`."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


def import_order(package):
    """Counts every import, also one inside a function or under TYPE_CHECKING. Raises CycleError for a circle."""
    graph = grimp.build_graph(package, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    return list(TopologicalSorter(imports).static_order())


def test_no_module_is_in_an_import_circle():
    order = import_order("draftline")
    assert order.index("draftline.errors") < order.index("draftline.cli")


def test_a_circle_through_a_package_s_own_file_is_found(tmp_path, monkeypatch):
    (package := tmp_path / "circular").mkdir()
    (package / "__init__.py").write_text("from circular.child import read\n")
    (package / "child.py").write_text("def read():\n    from circular import TABLE\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CycleError, match=r"circular\.child"):
        import_order("circular")
