from llmuxd.daemon.common.events import MAX_EVENTS, MAX_FIELD_CHARS, EventLog


def test_events_keep_their_order_when_the_clock_does_not_move():
    log = EventLog(lambda: 7.0)
    for number in range(6):
        log.add("turn", error=number % 2 == 0, number=number)
    assert [event["fields"]["number"] for event in log.recent()] == list(range(6))


def test_a_flood_of_ordinary_events_does_not_push_out_an_error():
    log = EventLog(lambda: 7.0)
    log.add("fault", error=True, code="storage", session=None)
    for _ in range(10_000):
        log.add("opened")
    first, *rest = log.recent()
    assert first == {"uptime_s": 7.0, "kind": "fault", "error": True, "fields": {"code": "storage"}}
    assert len(rest) == MAX_EVENTS


def test_errors_and_their_fields_are_bounded():
    log = EventLog(lambda: 0.0)
    for _ in range(1000):
        log.add("fault", error=True, reason="x" * 10_000)
    assert [len(event["fields"]["reason"]) for event in log.recent()] == [MAX_FIELD_CHARS] * MAX_EVENTS
