"""Seeded, varied English for the workloads. The phrases are model-written."""

import random

_PHRASES = {
    "who": (
        "the night porter, a visiting engineer, our neighbour, the harbour master, an apprentice, the "
        "baker, a delivery driver, the site manager, her brother, the gardener, a retired teacher, the "
        "electrician, one of the tenants, the nurse on duty, a surveyor, the youngest mechanic, the "
        "caretaker, a student"
    ),
    "did": (
        "inspected, replaced, photographed, repainted, measured, cleaned, unplugged, moved, tested, "
        "labelled, borrowed, dismantled, ordered, adjusted, weighed, forgot about, complained about, "
        "sketched, oiled, sold"
    ),
    "kind": (
        "rusty, spare, noisy, brand-new, cracked, portable, heavy, narrow, second-hand, solar, wooden, "
        "faulty, yellow, damp, expensive, borrowed, upper, forgotten, oversized, reliable, dusty, electric"
    ),
    "thing": (
        "pump, camera, gate, boiler, ladder, valve, router, freezer, lamp, generator, fan, meter, trolley, "
        "antenna, heater, battery, shutter, printer, tank, cable, bicycle, alarm, kettle, compressor, clock"
    ),
    "where": (
        "behind the workshop, in the cellar, near the loading bay, on the roof, beside the river, upstairs, "
        "at the north entrance, under the stairs, across the yard, inside the greenhouse, by the car park, "
        "along the corridor, outside the kitchen, at the ferry landing, in an empty office, next to the "
        "orchard"
    ),
    "when": (
        "on Monday, before dawn, last winter, after lunch, during the storm, at closing time, in early "
        "April, two weeks ago, around midnight, over the holidays, yesterday evening, once the rain "
        "stopped, this morning"
    ),
    "why": (
        "the insurer had asked, nobody else would, prices were rising, a fuse kept blowing, frost was "
        "forecast, guests were due, the manual said so, it smelled of smoke, the warranty was ending, water "
        "had got in, the readings looked odd, an audit was coming, the noise woke the children, there was "
        "time to spare"
    ),
    "went": (
        "failed, started humming, overheated, went missing, froze solid, came loose, worked perfectly, "
        "leaked, lost power, began to rattle, tripped a breaker, fell over, ran slowly, switched itself off"
    ),
}
_CHOICES = {slot: phrases.split(", ") for slot, phrases in _PHRASES.items()}
_STATEMENTS = [
    "{who} {did} the {kind} {thing} {where}.",
    "{when}, {who} {did} a {thing} because {why}.",
    "the {thing} {where} {went} {when}.",
    "since {why}, {who} {did} {number} {thing}s.",
    "according to {who}, every {kind} {thing} {went}.",
    "it took {number} minutes before {who} {did} that {thing}.",
    "{where}, some {kind} {thing} {went}, although {why}.",
    "nobody knows whether {who} really {did} it {when}.",
    "{thing} number {number} {went}, so {who} waited {where}.",
    "{who} wrote {when} that {why}.",
    "one {thing}, {kind} as it was, {went} after {number} days.",
    "had {who} not {did} the {thing}, it would still be {where}.",
]
_QUESTIONS = [
    "{thing}s: explain in detail why one {went} {when}.",
    "{who} {did} the {thing}. Describe what happens next.",
    "{kind} {thing}s worry me. Explain how to maintain them.",
    "{when} the {thing} {went}. List some likely causes.",
]


class Prose:
    """The same seed gives the same text, so that every contender reads the same words."""

    def __init__(self, seed: str, characters_per_token: float) -> None:
        self.random = random.Random(seed)
        self._characters_per_token = characters_per_token

    def passage(self, tokens: int) -> str:
        """About that many tokens."""
        length = round(tokens * self._characters_per_token)
        text = ""
        while len(text) <= length:
            text += self._sentence(_STATEMENTS) + " "
        return text[:length].rpartition(" ")[0].rstrip(".,") + "."

    def question(self) -> str:
        """About 14 tokens that invite a long answer."""
        return self._sentence(_QUESTIONS)

    def _sentence(self, frames: list[str]) -> str:
        words = {slot: self.random.choice(choices) for slot, choices in _CHOICES.items()}
        sentence = self.random.choice(frames).format(number=self.random.randrange(2, 99), **words)
        return sentence[0].upper() + sentence[1:]


# Tasks whose answer is mostly a copy of their text: correct, reformat, extract.
QUOTING_TASKS = [
    "Correct the spelling in this text and write it out again in full:\n\n"
    "The pump in the north cellar stoped shortly after midnight, and by morning the water had reached the "
    "second step. The caretaker switched off the power, carried the paint tins upstairs and telephoned the "
    "supplier, who promised an engineer before noon. When she arived she found that a plastic bag had "
    "wrapped itself around the float. She removed it, tested the motor twice and advised us to fit a wire "
    "guard over the drain before the autumn rains begin.",
    "Rewrite this text with each sentence on its own line, changing no words:\n\n"
    "Visitors must sign the book at the front desk before entering the laboratory. Coats and bags belong in "
    "the lockers beside the lift. Safety glasses are worn at all times, even when no experiment is running. "
    "Food and drink may be taken only in the common room on the second floor. If the alarm sounds, leave by "
    "the nearest staircase and gather under the chestnut tree. Nobody may return until the warden has "
    "counted every name on the list.",
    "Copy the message between the quotation marks exactly:\n\n"
    '"Our ferry leaves the island at a quarter past six, weather permitting, and reaches the mainland about '
    "ninety minutes later. Please bring the blue folder, both sets of keys and whatever is left of the "
    "apples. If the crossing is cancelled we shall stay another night at the inn and take the first boat on "
    "Thursday. In that case, ask the neighbours to feed the cat and move my appointment with the dentist to "
    'the following week."',
]
