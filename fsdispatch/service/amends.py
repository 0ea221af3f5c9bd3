"""What a master owes when it was deposed in the middle of publishing.

Nothing fences off its writes beside tasks, so they may have landed on top of its successor's. It
asks for those files to be written again, through a feed like any client.
"""

from collections.abc import Callable
from typing import TypeVar

from fsdispatch.client.feed import FeedWriter
from fsdispatch.core.messages import Control, Goodbye
from fsdispatch.core.ranges import Ranges
from fsdispatch.share.farm import Farm
from fsdispatch.system.host import Host

T = TypeVar("T")

RETRY_SECONDS = 1.0


def ask_to_republish(farm: Farm, host: Host, tasks_by_job: dict[int, Ranges]) -> None:
    feed = insist(farm, host, lambda: FeedWriter(farm, host))
    for job, tasks in tasks_by_job.items():
        feed.add(Control("republish", job, tasks))
    feed.add(Goodbye())
    insist(farm, host, feed.flush)
    feed.close()


def insist(farm: Farm, host: Host, call: Callable[[], T]) -> T:
    """What has deposed the master may be an outage that is not quite over."""
    while True:
        try:
            return call()
        except FileExistsError:  # The reply to its own creation was lost.
            pass
        except OSError as error:
            if not farm.will_pass(error):
                raise
        host.sleep(RETRY_SECONDS)
