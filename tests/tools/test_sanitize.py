import pytest

from tools.sanitize import lines_of, races


def report(reader, writer, counted=1):
    read, write = (lines_of("tiled/hopper/forward.py", x)[0] for x in (reader, writer))
    return (
        f"========= Error: Race reported between Read access at forward_hopper+0x1 in {read}\n"
        f"=========     and Write access at forward_hopper+0xf880 in {write} [16 hazards]\n"
        f"========= \n========= RACECHECK SUMMARY: {counted} hazard displayed\n"
    )


def test_only_the_hand_over_is_passed_over():
    assert races(report("forward_hopper", "forward_hopper")) == ([], 1)
    for pair in ("attend", "forward_hopper"), ("forward_hopper", "produce"):
        real, passed_over = races(report(*pair))
        assert (len(real), passed_over) == (1, 0)


@pytest.mark.parametrize("text", ["", report("attend", "attend", counted=2)])
def test_a_report_that_does_not_add_up_is_refused(text):
    with pytest.raises(ValueError, match="cannot read"):
        races(text)
