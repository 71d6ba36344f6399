import pickle

from hopline.errors import Blocker, NotStreamable


def test_a_refusal_reads_the_same_after_it_has_come_from_another_process():
    sent = NotStreamable([Blocker("flip", "net.py:3", "reverses time", "Remove it.")], "node 'a'")
    received = pickle.loads(pickle.dumps(sent))
    assert (str(received), received.blockers) == (str(sent), sent.blockers)
