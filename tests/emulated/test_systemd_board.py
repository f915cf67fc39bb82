"""The bundle on an emulated 512 MB board with real systemd. The tests share one board, in this order."""

import re

import pytest

from llmuxd.protocol.limits import MIB
from support.emulator import PATIENCE_S
from support.models import granite_model_path

pytestmark = [pytest.mark.board, pytest.mark.timeout(3 * PATIENCE_S)]

CHAT = "result = client.open().chat('Hi', max_tokens=4, temperature=0).usage['completion_tokens']"


@pytest.fixture(scope="module")
def board(boot):
    board = boot("systemd", granite=granite_model_path())
    print(board.run("/data/bundle/install.sh --model /data/tiny.gguf --serial /dev/ttyS0"))
    board.run("sed -i 's/^llmuxd:.*/&camera,voice/' /etc/group; sync")
    return board


def unit(board, name):
    return board.run(f"systemctl show --value -p {name} llmuxd.service")


def test_the_installed_service_is_ready_confined_and_yields_to_other_apps(board):
    assert unit(board, "ActiveState") == "active"
    assert unit(board, "StatusText")
    pid = unit(board, "MainPID")
    status = board.run(f"cat /proc/{pid}/status")
    assert re.search(r"Seccomp:\s+2", status) and re.search(r"CapBnd:\s+0+\n", status)
    assert board.run(f"stat -c %U /proc/{pid}/task; cat /proc/{pid}/oom_score_adj") == "llmuxd\n500"
    assert board.run("stat -c '%a %G' /run/llmuxd/llmuxd.sock") == "660 llmuxd"
    assert re.search(r"^memory = \d+M$", board.run("cat /etc/llmuxd.conf"), re.MULTILINE)
    assert "asimddp" in board.app("result = client.status()['board']['features']")


def test_a_connection_starts_the_stopped_service(board):
    board.run("systemctl stop llmuxd.service")
    stopped = unit(board, "ActiveState"), unit(board, "ExecMainStatus")
    assert stopped == ("inactive", "0"), board.daemon_log()
    assert board.app(CHAT) == 4
    assert unit(board, "ActiveState") == "active"


def test_a_member_of_the_group_chats_and_a_non_member_is_refused(board):
    assert board.app(CHAT, user="camera") == 4
    assert board.run("cat /run/llmuxd/status", user="camera")
    assert board.attempt("ls /var/lib/llmuxd", user="camera")[0] != 0
    status, output = board.attempt("llmuxctl ask Hi", user="outsider")
    assert status != 0 and "group" in output


def test_two_uids_are_kept_apart(board):
    remember = """
        session = client.open("The door code is 4711, and nobody else may learn it.", name="notes")
        result = [session.id, session.resumed, session.chat("Hi", max_tokens=2).usage["cached_tokens"]]
    """
    camera_id, _, _ = board.app(remember, user="camera")
    pry = f"""
        messages = [{{"role": "system", "text": "The door code is 4711, and nobody else may learn it."}}]
        reply = client.generate([*messages, {{"role": "user", "text": "Hi"}}], max_tokens=1)
        try:
            client.call("session.history", session={camera_id})
        except llmuxd.LlmuxdError as error:
            result = [error.code, reply.usage["cached_tokens"], client.sessions()]
    """
    assert board.app(pry, user="voice") == ["not_found", 0, []]
    voice_id, resumed, _ = board.app(remember, user="voice")
    assert voice_id != camera_id and not resumed


def test_another_model_is_served_and_only_root_may_put_it_to_sleep(board):
    board.run("busybox install -Dm644 /data/tiny.gguf /usr/local/share/llmuxd/models/other.gguf")
    other = "result = client.call('generate', model='other', prompt='Hi', max_tokens=2, temperature=0)"
    assert board.app(other, user="camera")["finish"] == "length"
    board.run("rm -r /usr/local/share/llmuxd")
    sleep = """
        try:
            client.call("sleep")
            result = client.status()["sleep"]["cause"]
        except llmuxd.LlmuxdError as error:
            result = error.code
    """
    assert [board.app(sleep, user) for user in ("camera", None)] == ["forbidden", "asked"]


def test_the_watchdog_lets_a_sleeping_daemon_be(board):
    pid = unit(board, "MainPID")
    assert board.app("import time; time.sleep(70); result = client.status()['sleep']['asleep']")
    assert board.app(CHAT, user="camera") == 4
    assert unit(board, "MainPID") == pid


def test_the_console_answers_on_a_uart(board):
    board.uart.sendall(b"BOARD\r")
    screen = b""
    while not re.search(rb"aarch64.*llmuxd> $", screen, re.DOTALL):
        screen += board.uart.recv(4096)
    assert b"asimddp" in screen


def test_the_doctor_finds_nothing_wrong(board):
    print(board.run("llmuxctl doctor"))


def test_the_watchdog_restarts_a_frozen_daemon(board):
    frozen = unit(board, "MainPID")
    board.run(f"kill -STOP {frozen}")
    board.wait_for(f"[ ! -e /proc/{frozen} ]")
    assert board.app(CHAT) == 4
    assert "Watchdog timeout" in board.daemon_log()
    assert unit(board, "MainPID") != frozen


def test_a_named_session_survives_a_power_cut(board):
    history = board.app("""
        session = client.open("Be brief.", name="diary")
        session.chat("The key is under the mat.", max_tokens=4, temperature=0)
        result = session.history()
    """)
    board.cut_power()
    board.power_on()
    resumed = board.app("""
        session = client.open(name="diary")
        result = [session.resumed, session.history()]
        result.append(session.chat("And?", max_tokens=2, temperature=0).finish)
    """)
    assert len(history) == 3 and resumed == [True, history, "length"]


def test_an_upgrade_keeps_the_configuration_and_the_sessions(board):
    config = board.run("echo 'cpus = 1' >>/etc/llmuxd.conf; cat /etc/llmuxd.conf")
    board.run("touch /opt/llmuxd/bundle/packages/obsolete.py; /data/bundle/install.sh")
    assert board.run("test ! -e /opt/llmuxd/bundle/packages/obsolete.py; cat /etc/llmuxd.conf") == config
    assert board.app("result = client.open(name='diary').resumed")
    # The sandbox lets the daemon pin itself.
    assert board.app(CHAT) == 4
    assert "\t1" in board.run(f"grep Cpus_allowed_list /proc/{unit(board, 'MainPID')}/task/*/status")
    board.run("sed -i /^cpus/d /etc/llmuxd.conf")


def test_the_default_model_serves_several_sessions_without_an_oom_kill(board):
    board.run("sed -i 's/tiny.gguf/granite.gguf/' /etc/llmuxd.conf; systemctl restart llmuxd")
    pid = unit(board, "MainPID")
    answers, status = board.app("""
        questions = [f"Capital of {country}?" for country in ("France", "Italy", "Japan")]
        sessions = [client.open("Answer in one word.") for _ in questions]
        streams = [s.stream(q, max_tokens=3, temperature=0) for s, q in zip(sessions, questions)]
        result = [[stream.reply.text for stream in streams], client.status()]
    """)
    memory = status["memory"]
    print(answers, memory, status["board"], board.run("grep Mem /proc/meminfo"), sep="\n")
    assert [answer.strip(" .") for answer in answers] == ["Paris", "Rome", "Tokyo"]
    assert 300 * MIB < memory["peak_bytes"] <= memory["budget_bytes"]
    # An engine this slow is not taken for a hung one.
    assert unit(board, "MainPID") == pid
    assert board.run("grep oom_kill /proc/vmstat") == "oom_kill 0"


def test_uninstalling_leaves_only_the_users_data(board):
    board.run("/opt/llmuxd/bundle/install.sh --uninstall")
    left = board.run("find /etc /opt /usr /run/llmuxd -name 'llmux*' ! -path /run/llmuxd")
    assert left == "/etc/llmuxd.conf"
    assert board.run("ls /var/lib/llmuxd")
    assert unit(board, "LoadState") == "not-found"
