import threading

from oellm.data.ahead import ahead


def test_an_item_is_made_while_the_last_is_in_use_only_where_a_core_is_spare():
    was_begun = [threading.Event() for _ in range(5)]

    def items():
        for number, event in enumerate(was_begun):
            event.set()
            yield number

    has_spare_core = [False, True, True, False, True]
    taken = []
    for number in ahead(items(), iter(has_spare_core).__next__):
        taken.append(number)
        if number < 4 and has_spare_core[number]:
            assert was_begun[number + 1].wait(timeout=60)
        elif number < 4:
            assert not was_begun[number + 1].is_set()
    assert taken == [0, 1, 2, 3, 4]
