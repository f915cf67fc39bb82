"""The daemon through a msgpack-rpc client that was written for another program."""

import pytest
from pynvim.msgpack_rpc import socket_session

from support.turns import CAPITAL


def test_pynvim_chats_streams_and_reads_errors(daemon):
    rpc = socket_session(str(daemon.socket))
    try:
        assert rpc.request("hello")["protocol"] == 1
        session = rpc.request("session.open", {"system": "Be brief."})["session"]
        turn = {"session": session, "text": CAPITAL, "temperature": 0, "max_tokens": 20, "stream": 1}
        text = rpc.request("session.chat", turn)["text"]
        assert "Paris" in text
        streamed = ""
        while streamed != text:
            _, event, [fields] = rpc.next_message()
            streamed += fields["text"] if event == "token" else ""
            assert text.startswith(streamed)
        with pytest.raises(Exception, match="max_tokens"):
            rpc.request("session.chat", turn | {"max_tokens": 0})
        assert rpc.request("session.close", {"session": session}) == {}
    finally:
        rpc.close()
