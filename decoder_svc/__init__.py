"""Internal: the service that turns slots into tokens, in one continuous batch."""
