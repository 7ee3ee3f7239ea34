"""Internal: the speech pipeline, for every model family: audio in, events out.

`file` and `live` cut audio into windows (`vad`, `windows`) and hand each to the `transcriber`,
which takes it through a lease with the family's `adapter`. `transcript` makes the events.
Live audio also has a `listener`, which ends its turns, and `interim` text.
"""
