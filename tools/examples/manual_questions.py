"""Answers each line of standard input from a manual that is far longer than the model's window.

The manual is split into passages once. For each question, the model reads only the nearest few.

    llmuxctl pull --no-default minilm
    llmuxctl collection split manual docs/*.md --model minilm
    echo "Which port does the gateway listen on?" | python tools/examples/manual_questions.py
"""

import sys

from llmuxd import Client, LlmuxdError

SYSTEM = "Answer the question in one sentence, using only the passages from the manual."
NUM_PASSAGES = 3
# A small model answers even from passages that are beside the point, so it is not shown those.
MIN_SCORE = 0.3


def answer(client: Client, question: str) -> None:
    hits = [
        hit for hit in client.collection("manual").search(question, NUM_PASSAGES) if hit.score >= MIN_SCORE
    ]
    if not hits:
        print("The manual does not seem to cover that.", flush=True)
        return
    # The best passage goes last, next to the question.
    passages = "\n\n".join(hit.text for hit in reversed(hits))
    messages = [
        {"role": "system", "text": SYSTEM},
        {"role": "user", "text": f"{passages}\n\nQuestion: {question}"},
    ]
    reply = client.generate(messages, max_tokens=80, temperature=0)
    print(one_line(reply.text), flush=True)
    # The search is right more often than the model, which misreads tables, so the passages are shown too.
    for hit in hits:
        print("   ", one_line(f"[{hit.id}] {hit.text}"), flush=True)


def one_line(text: str) -> str:
    """With nothing that a terminal would act on."""
    return "".join(filter(str.isprintable, " ".join(text.split())))


def main() -> None:
    with Client() as client:
        for question in filter(None, map(str.strip, sys.stdin)):
            answer(client, question)


if __name__ == "__main__":
    try:
        main()
    except LlmuxdError as error:
        sys.exit(str(error))
