"""The sizes of the decoder's fixed buffers, which are also the limits of a request's options."""

# Tokens that a step keeps for each row, and so the largest top_k.
CANDIDATES = 64
MAX_BEAMS = 16
# The longest n-gram that can be kept from repeating, and the longest suppressed phrase.
MAX_PHRASE_TOKENS = 8
# Suppressed phrases of more than one token, for each sequence.
MAX_PHRASES = 64
# The end of a prompt that runs as rows of a step; `extend` takes what comes before.
PROMPT_ROWS = 8
