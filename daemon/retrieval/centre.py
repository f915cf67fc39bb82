"""Sentences about nothing in particular. The mean of their vectors is what a model finds in every text.

Some models give any two texts a cosine of 0.7. With this mean taken away, unrelated texts are near 0 for all.
The sentences are model-written.
"""

from array import array
from collections.abc import Sequence

from llmuxd.daemon.runtime.engine.matrix import Floats

SENTENCES = (
    "Why do leaves change colour in autumn?",
    "Who built the pyramids?",
    "How do I get a stain out of a wool coat?",
    "What is the best way to learn the violin?",
    "Can you explain how vaccines work?",
    "Tell me about the moons of Jupiter.",
    "Which team won the match last night?",
    "Where can I rent a canoe?",
    "Is it safe for dogs to eat grapes?",
    "I need a lawyer to look at this contract.",
    "My knee has been hurting since Tuesday.",
    "Please write a poem about the sea.",
    "How much does an elephant weigh?",
    "When did the Roman Empire fall?",
    "Are shares in steel companies going up?",
    "Show me how to tie a bow tie.",
    "I think my neighbour is moving away.",
    "The committee postponed its vote on the bill.",
    "What are the rules of chess?",
    "Find me a good novel about spies.",
    "She planted tulips along the fence.",
    "Do you believe in ghosts?",
    "The compiler reports a missing semicolon.",
    "Help me choose a university.",
    "That actor was in a film about pirates.",
    "How deep is the Pacific Ocean?",
    "Give me some tips for a job interview.",
    "The bridge was closed for repairs.",
    "Should I paint the boat green or blue?",
    "What do Buddhists believe?",
    "I would like to know more about volcanoes.",
    "Our cat hid under the sofa again.",
)


def mean(vectors: Sequence[Floats]) -> Floats:
    return array("f", (sum(values) / len(vectors) for values in zip(*vectors, strict=True)))
