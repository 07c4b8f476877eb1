"""The planner's tuned numbers. Sizes are in tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    # A splice must save this much to be worth any loss of fidelity.
    least_saving: int = 128
    shortest_run: int = 32
    # A moved run's first tokens and the prompt's last ones lean most on what comes before them.
    seam: int = 8
    tail: int = 32
    wide_seam: int = 256
    # The model attends most to the last few messages, so a change among them gets a wider seam.
    # With 8 tokens in place of 64, a moving note drifted by 0.026 in place of 0.018.
    late: int = 640
    late_seam: int = 64
    # A text that holds this share of another is a version of the same chat.
    same_chat_share: float = 0.75
    least_opening: int = 16
    # The handicap of cells that were already moved once.
    inexact_handicap: int = 64
    # Cells that missed a late change are worse than those that saw a few old messages more.
    late_handicap: int = 256
    # An echo is this many phrases in a row, as fewer repeat by chance.
    phrase: int = 5
    phrases_in_a_row: int = 3
    # An edit of a word or two is known by the words before it.
    echo_lead: int = 12
    # What a passage says of the phrase follows it.
    echo_trail: int = 8
    # A phrase that comes more often than this is markup or a habit of speech.
    most_phrase_uses: int = 6
    # Each passage costs a step of its own, so only the latest are redone.
    most_echo_tokens: int = 64
    # Between two far checkpoints, an echo would cost all the text back to the first.
    most_for_echoes: int = 256


TUNING = Tuning()
