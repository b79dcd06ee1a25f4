"""What one request, one connection and one process may take. docs/endpoint.md lists them."""

#: Also after decompression.
BODY_BYTES_MAX = 16 << 20
HEAD_BYTES_MAX = 64 << 10
NESTING_MAX = 32
ROWS_MAX = 10_000
#: Of a context, a row, the columns or the inputs. Twice the most slots, for their weights.
NAMES_MAX = 20_000
#: A cross with the rows' slots repeats the context for each row. Its size is in characters.
CONTEXT_TIMES_ROWS_MAX = 256 << 20

#: In each process: the requests that wait for their scores, and the bytes of all bodies held.
QUEUE_MAX, HELD_BYTES_MAX = 64, 128 << 20

#: For a whole request to arrive.
ARRIVAL_S = 10
#: Longer than the usual load balancer's 60 s, so that it is never the server that hangs up first.
IDLE_S = 75
#: For the requests in flight after SIGTERM. Kubernetes kills after 30 s.
DRAIN_S = 25


class RefusalError(Exception):
    """A request that gets another status than the 400 of an `InputError`."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status
