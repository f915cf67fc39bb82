"""A voice assistant that can be interrupted, and that remembers only what it had said aloud.

Typed lines stand in for speech recognition, and slow printing for speech. Type while it talks to barge in.

    python tools/examples/voice_assistant.py
"""

import queue
import sys
import threading

from llmuxd import Client, LlmuxdError, Session

SECONDS_PER_CHARACTER = 0.03


class Microphone:
    def __init__(self) -> None:
        self._utterances: queue.Queue[str | None] = queue.Queue(maxsize=1)
        self._changed = threading.Condition()
        self._num_unanswered = 0
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        for line in filter(None, map(str.strip, sys.stdin)):
            with self._changed:
                self._num_unanswered += 1
                self._changed.notify()
            self._utterances.put(line)
        self._utterances.put(None)

    def next_utterance(self) -> str | None:
        utterance = self._utterances.get()
        with self._changed:
            self._num_unanswered -= 1
        return utterance

    def hears_speech(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._num_unanswered > 0, seconds)


def answer(session: Session, utterance: str, microphone: Microphone) -> None:
    num_spoken = 0
    with session.stream(utterance, max_tokens=64, temperature=0) as stream:
        for piece in stream:
            for character in piece:
                if microphone.hears_speech(SECONDS_PER_CHARACTER):
                    # The model runs ahead of the voice, and may have finished. This works either way.
                    stream.abort(keep_chars=num_spoken)
                    print(" [interrupted]", flush=True)
                    return
                print(character, end="", flush=True)
                num_spoken += 1
    print(flush=True)


def main() -> None:
    system = "You are a voice assistant. Answer in one or two spoken sentences."
    with Client() as client, client.open(system, priority="interactive") as session:
        microphone = Microphone()
        while utterance := microphone.next_utterance():
            answer(session, utterance, microphone)
        print("What it remembers:")
        for message in session.history()[1:]:
            print(f"  {message['role']}: {message['text']!r}")


if __name__ == "__main__":
    try:
        main()
    except LlmuxdError as error:
        sys.exit(str(error))
