"""Seeded text of a wanted size, whatever the model's vocabulary. The words are model-chosen."""

import random

from llmuxd.tools.soak.link import Link

# Each is one token in most vocabularies.
WORDS = (
    *("pump", "gate", "lamp", "door", "water", "north", "cold", "open", "road", "light", "house", "field"),
    *("river", "stone", "glass", "wind", "night", "green", "small", "table", "paper", "train", "bird", "key"),
    *("wall", "floor", "fire", "rain", "tree", "boat", "clock", "bread"),
)


class Filler(random.Random):
    """Hardly any two texts begin alike, so each has to be computed."""

    async def measure(self, link: Link) -> None:
        result = await link.call("tokenize", text=" ".join(WORDS))
        self._word_tokens = len(result["tokens"]) / len(WORDS) if result else 1.0

    def text(self, words: int, most_tokens: int) -> str:
        """That many words, or as many as take about `most_tokens`."""
        count = max(1, min(words, int(most_tokens / self._word_tokens)))
        # Whole shuffles of the list, so that the size is the measured one and not a matter of luck.
        shuffles = [word for _ in range(0, count, len(WORDS)) for word in self.sample(WORDS, len(WORDS))]
        return " ".join(shuffles[:count])
