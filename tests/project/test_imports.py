import graphlib

import grimp


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions, and those for types alone, count too. A CycleError names the modules."""
    graph = grimp.build_graph("warmstart", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "warmstart.report" in imports["warmstart.errors"]  # which is for types alone
    graphlib.TopologicalSorter(imports).prepare()
