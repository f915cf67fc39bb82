"""A bare msgpack-rpc connection, for tests that need to see, order or break the bytes themselves."""

import itertools
import socket
import subprocess
import sys

import msgpack

# A socket keeps the credentials of the process that connected it, whoever uses it afterwards.
_CONNECT_AS = """
import os, socket, sys
os.setuid(int(sys.argv[1]))
socket.socket(fileno=int(sys.argv[2])).connect(sys.argv[3])
"""


class Wire:
    def __init__(self, path, uid=None):
        """With `uid`, the daemon sees another process, of that user."""
        self.socket = socket.socket(socket.AF_UNIX)
        if uid is None:
            self.socket.connect(str(path))
        else:
            descriptor = self.socket.fileno()
            command = [sys.executable, "-ISc", _CONNECT_AS, str(uid), str(descriptor), path.name]
            subprocess.run(command, cwd=path.parent, pass_fds=[descriptor], check=True)
        self.socket.settimeout(60)
        self.received = []  # every message so far, in order of arrival
        self._unpacker = msgpack.Unpacker()
        self._ids = itertools.count(1)
        self._responses = {}

    def send(self, method, /, **params):
        """Returns the request's id without waiting."""
        return self.send_together((method, params))[0]

    def send_together(self, *requests):
        """Sends (method, params) pairs in one write, so the daemon has them all before it runs any."""
        messages = [[0, next(self._ids), method, [params]] for method, params in requests]
        self.socket.sendall(b"".join(map(msgpack.packb, messages)))
        return [message[1] for message in messages]

    def read(self):
        """The next message, or None once the daemon has closed the connection."""
        while (message := next(self._unpacker, None)) is None:
            try:
                data = self.socket.recv(65_536)
            except ConnectionResetError:
                data = b""
            if not data:
                return None
            self._unpacker.feed(data)
        self.received.append(message)
        if message[0] == 1:
            assert message[1] not in self._responses, "a request was answered twice"
            self._responses[message[1]] = message
        return message

    def read_to_end(self):
        return list(iter(self.read, None))

    def response(self, request):
        """(error, result)"""
        while request not in self._responses:
            assert self.read(), f"closed with no response, after {self.received[-1:]}"
        return self._responses[request][2:]

    def result(self, request):
        error, result = self.response(request)
        assert error is None, error
        return result

    def error(self, request):
        """The error's details, with its `code` and `message`."""
        error, result = self.response(request)
        assert error is not None and result is None, result
        return {"code": error[0], "message": error[1], **error[2]}

    def call(self, method, /, **params):
        return self.result(self.send(method, **params))

    def refusal(self, method, /, **params):
        return self.error(self.send(method, **params))

    def open(self, **params):
        return self.call("session.open", **params)["session"]

    def chat(self, session, text, **options):
        """A short greedy turn, unless `options` say otherwise."""
        options = {"max_tokens": 8, "temperature": 0} | options
        return self.call("session.chat", session=session, text=text, **options)

    def history(self, session):
        return [
            (entry["role"], entry["text"])
            for entry in self.call("session.history", session=session)["messages"]
        ]

    def info(self, session):
        return self.call("session.info", session=session)

    def notifications(self, event, stream):
        fields = (message[2][0] for message in self.received if message[:2] == [2, event])
        return [entry for entry in fields if entry["stream"] == stream]

    def streamed(self, stream):
        return "".join(piece["text"] for piece in self.notifications("token", stream))

    def await_text(self, stream, chars=1):
        while len(self.streamed(stream)) < chars:
            message = self.read()
            assert message and not (message[0] == 1 and message[2]), message

    def close(self):
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
