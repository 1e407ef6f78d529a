from streamkit_engine.queue.life import TRANSITIONS, Phase


def reachable(start):
    found, new = set(), {start}
    while new:
        found |= new
        new = {after for phase in new for after in TRANSITIONS[phase].values()} - found
    return found


def test_every_phase_can_be_reached_and_can_end():
    assert reachable(Phase.WAITING) == set(Phase)
    assert all(Phase.ENDED in reachable(phase) for phase in Phase)


def test_only_a_running_stream_has_its_end_stored():
    into_storing = {phase for phase in Phase if Phase.STORING in TRANSITIONS[phase].values()}
    assert into_storing == {Phase.RUNNING, Phase.STORING_THEN_AGAIN}
