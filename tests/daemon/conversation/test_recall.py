"""What the real model remembers shows which tokens it was given."""

from support.tiny_daemon import computed
from support.turns import ENDLESS
from support.wire import Wire

NAMES = ["Alice", "Boris", "Carmen", "Dmitri"]


def tell(name):
    return f"My name is {name}. Remember it."


def test_each_session_recalls_its_own_fact_through_forks_aborts_and_resets(daemon):
    with Wire(daemon.socket) as wire:
        sessions = [wire.open(system="You are a helpful assistant.") for _ in NAMES[:3]]
        for session, name in zip(sessions, NAMES, strict=False):
            wire.send("session.append", session=session, role="user", text=tell(name))
            wire.call("session.append", session=session, role="assistant", text=f"Hello, {name}.")
        sessions.append(wire.call("session.fork", session=sessions[0])["session"])
        wire.call("session.reset", session=sessions[3])
        wire.chat(sessions[3], tell(NAMES[3]), stream=1)
        wire.call("session.abort", session=sessions[3], stream=1, keep_chars=0)
        wire.send("session.chat", session=sessions[1], text=tell("Zelda"), stream=2, **ENDLESS)
        wire.await_text(2)
        wire.call("session.abort", session=sessions[1])
        question = {"text": "What is my name?", "max_tokens": 12, "temperature": 0}
        ids = wire.send_together(*(("session.chat", question | {"session": session}) for session in sessions))
        for id, name in zip(ids, NAMES, strict=True):
            answer = wire.result(id)["text"]
            assert [known for known in (*NAMES, "Zelda") if known in answer] == [name], answer


def test_five_turns_each_compute_only_their_text_and_the_templates_tokens(daemon):
    with Wire(daemon.socket) as wire:
        session = wire.open()
        wire.chat(session, "Name a colour.", max_tokens=20)
        for seed, text in enumerate(["Another?", "And a fruit?", "Two more, please.", "Thanks."]):
            reply = wire.chat(session, text, max_tokens=20, temperature=1.5, seed=seed)
            assert computed(reply) <= len(wire.call("tokenize", text=text)["tokens"]) + 12
