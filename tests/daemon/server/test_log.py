from support.tiny_daemon import spelling
from support.turns import WEATHER_TOOL

SECRET = "zq7secret"


def test_no_client_text_reaches_the_log_the_events_or_the_metrics(connect):
    daemon, wire = connect()
    tool = {"type": "function", "function": WEATHER_TOOL["function"] | {"name": SECRET}}
    session = wire.open(name=SECRET, system=SECRET, tools=[tool])
    chat = {"session": session, "text": SECRET, "max_tokens": 4}
    for method, params in [
        ("session.chat", chat | spelling(SECRET) | {"turn_id": SECRET}),
        ("session.chat", chat | {"grammar": f"root ::= {SECRET}"}),
        ("session.chat", chat | {"json_schema": {"$ref": SECRET, SECRET: 1}}),
        ("session.chat", chat | {"text": SECRET * 2000}),
        ("session.chat", chat | {"stop": [SECRET], "timeout_ms": 0.001}),
        ("session.chat", chat | {"priority": SECRET}),
        ("session.choose", {"session": session, "text": SECRET, "options": [SECRET, SECRET]}),
        ("session.open", {"name": SECRET, "system": SECRET * 2}),
        ("hello", {SECRET: SECRET}),
        (SECRET, {}),
    ]:
        wire.response(wire.send(method, **params))
    assert SECRET in str(wire.history(session))
    assert SECRET not in str([wire.call(method) for method in ("diagnostics", "metrics", "status")])
    wire.socket.sendall(SECRET.encode())
    wire.read_to_end()
    assert daemon.stop() == 0
    assert SECRET not in daemon.log()
