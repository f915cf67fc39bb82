"""A session that was stored with tools, under a model that has none."""

from support.tiny_daemon import restart
from support.turns import WEATHER_TOOL

PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"


def test_it_cannot_go_on_unless_it_is_reopened_without_them(connect, tmp_path):
    daemon, wire = connect()
    names = ["kept", "kept too", "reset", "closed"]
    sessions = {name: wire.open(name=name, system="rules", tools=[WEATHER_TOOL]) for name in names}
    for session in sessions.values():
        wire.call("session.append", session=session, role="user", text="hello")
    history = [("system", "rules"), ("user", "hello")]
    (template := tmp_path / "plain.jinja").write_text(PLAIN_TEMPLATE)
    wire = restart(daemon, chat_template=template)
    stored, session = (daemon.state_dir / "sessions.db").read_bytes(), sessions["kept"]
    for method, params in [
        ("session.open", {"name": "kept"}),
        ("session.open", {"name": "kept"}),  # now that it is loaded
        ("session.open", {"name": "kept", "priority": "interactive"}),
        ("session.chat", {"session": session, "text": "hi"}),
        ("session.choose", {"session": session, "text": "hi", "options": ["a", "b"]}),
        ("session.append", {"session": session, "role": "user", "text": "hi"}),
        ("session.fork", {"session": session}),
    ]:
        error = wire.refusal(method, **params)
        assert (error["code"], error["parameter"], error["session"]) == ("invalid_request", "tools", session)
        assert "no <tool_call> format" in error["message"]
    assert wire.history(session) == history
    assert (daemon.state_dir / "sessions.db").read_bytes() == stored

    assert wire.history(wire.open(name="kept", on_mismatch="keep_history")) == history
    assert wire.history(wire.open(name="kept too", tools=[], on_mismatch="keep_history")) == history
    assert wire.history(wire.open(name="reset", on_mismatch="reset")) == history[:1]
    assert wire.chat(wire.open(name="kept"), "hi")["finish"] == "length"
    wire.call("session.close", session=sessions["closed"])
    assert wire.call("status")["sessions"]["named"] == 3
