from portnb.facts.values import Value, merged


def nested(name):
    value = Value("object", name)
    for _ in range(100):
        value = Value("container", parts=(value, value))
        hash(value)
    return value


def test_values_that_differ_deep_inside_are_told_apart_without_a_walk_through_their_shared_parts():
    first, second = nested("first"), nested("second")
    hashes = {hash(first), hash(second), hash(nested("first"))}
    assert len(hashes) == 2
    kept = len(merged([first, second, first]))
    assert kept == 2
