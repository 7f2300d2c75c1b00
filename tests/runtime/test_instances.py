import support

PROGRAM = """
    import gc
    from warmstart.runtime.instances import Instances

    class Kind: ...

    instances, ballast = Instances(lambda: Kind), [[] for _ in range(20_000)]
"""


def test_instances_are_found_after_each_freeze_and_stay_frozen():
    code = """
    made = []
    for _ in range(3):
        made.append(Kind())
        ballast += [[] for _ in range(1000)]
        gc.freeze()
        print(set(instances.all()) == set(made), gc.get_freeze_count() > len(ballast))
    """
    assert support.python(PROGRAM + code).stdout.split() == ["True"] * 6


def test_a_program_that_freezes_nothing_has_nothing_frozen():
    code = """
    made, before = Kind(), gc.get_freeze_count()
    print(instances.all() == [made], gc.get_freeze_count() == before)
    """
    assert support.python(PROGRAM + code).stdout.split() == ["True"] * 2
