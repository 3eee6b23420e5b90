"""kloss as a guest in someone else's process."""

import subprocess
import sys
import textwrap

import pytest

START = """
import atexit, os, signal, sys, threading, time
at_exit = []
atexit.register(lambda: [step() for step in at_exit])
import kloss, torch
torch.set_num_threads(2)
hidden, weight, labels = torch.randn(256, 8), torch.randn(20000, 8), torch.arange(256)
logits = hidden @ weight.T
def losses():
    sources = (logits, kloss.Linear(hidden, weight))
    return [kloss.cross_entropy(source, labels).item() for source in sources]
"""

PROGRAMS = {
    "a forked child calls and exits": """
        expected = losses()
        for calls in (True, False):
            if not (child := os.fork()):
                signal.alarm(20)
                sys.exit(calls and losses() != approx(expected))
            assert os.waitpid(child, 0)[1] == 0
        assert losses() == expected
    """,
    "a child is forked while another thread is in a call": """
        expected = losses()
        def spin():
            while True:
                losses()
        threading.Thread(target=spin, daemon=True).start()
        for _ in range(5):
            time.sleep(0.02)
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(kloss.cross_entropy(logits, labels).item() != expected[0])
            assert os.waitpid(child, 0)[1] == 0
    """,
    "exit finds daemon threads in calls": """
        def spin():
            while True:
                kloss.cross_entropy(logits, labels)
        for _ in range(2):
            threading.Thread(target=spin, daemon=True).start()
        time.sleep(0.3)
    """,
    "an earlier exit handler waits for a daemon thread's call": """
        ends = threading.Event()
        worker = threading.Thread(target=lambda: ends.wait() and losses(), daemon=True)
        worker.start()
        losses()
        at_exit += [ends.set, worker.join]
    """,
    "the thread count follows torch": """
        def others():
            time.sleep(0.3)
            process, own = time.process_time(), time.thread_time()
            for _ in range(30):
                kloss.cross_entropy(logits, labels)
            return (time.process_time() - process) / (time.thread_time() - own) - 1
        found = []
        for threads in (1, 3, 1):
            torch.set_num_threads(threads)
            assert (others() > 0.1) == (threads > 1) and torch.get_num_threads() == threads
            found.append(losses()[0])
        assert len(set(found)) == 1
    """,
    "check_calls needs no numpy": """
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", "file://" + sys.argv[1], rank=0, world_size=1)
        options = {"shard": kloss.Shard(0, check_calls=True), "vocab_size": 20000}
        assert kloss.cross_entropy(logits, labels, **options).item() == approx(losses()[0])
        try:
            kloss.cross_entropy(logits, labels[1:], **options)
            sys.exit("accepted")
        except ValueError as error:
            assert "labels has" in str(error)
        # While anything holds the group, gloo's threads live on, and race with Python's exit.
        del options
        torch.distributed.destroy_process_group()
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_ends_well(tmp_path, name):
    without_numpy = "import sys; sys.modules['numpy'] = None\n" if "numpy" in name else ""
    program = without_numpy + "from pytest import approx" + START
    arguments = [
        sys.executable,
        "-c",
        program + textwrap.dedent(PROGRAMS[name]),
        tmp_path / "store",
    ]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
