"""How many collections each uid may have, and how large. They outlive processes, so shares go by uid."""

from collections.abc import Callable, Iterable

from llmuxd.daemon.common.origin import Client
from llmuxd.daemon.memory.shares import Scope, Shares
from llmuxd.daemon.runtime.engine.matrix import packed_size
from llmuxd.daemon.storage.collection_store import Collection
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import Limits

_ITEM_BYTES = 256  # its rows, its entries in indexes, and what they leave unused of their pages


def disk_bytes(collection: Collection) -> int:
    return collection.text_bytes + collection.count * (packed_size(collection.dimensions) + _ITEM_BYTES)


def require_room(limits: Limits, all_others: Iterable[Collection], old: Collection, new: Collection) -> None:
    """A collection that does not grow is never refused, even if a limit has been lowered."""
    if new.count > max(old.count, limits.collection_items):
        message = f"the collection would have {new.count} items, over the limit of {limits.collection_items}"
        raise LlmuxdError(Code.TOO_LARGE, message, asked=new.count, limit=limits.collection_items)
    others = list(all_others)

    def require(what: str, key: str, size: Callable[[Collection], int]) -> None:
        capacity = getattr(limits, key)
        shares, client = Shares(capacity, interactive_reserve=0), Client(new.uid, 0)
        held = 0 if old.id is None else size(old)
        shares.add(client, held)
        for other in others:
            shares.add(Client(other.uid, 0), size(other))
        if (asked := size(new) - held) > 0 and (scope := shares.full_scope(client, asked)):
            if asked > (most := Shares(capacity, interactive_reserve=0).room(client)):
                message = f"the put takes {asked} of {what}, and {key} lets one user have {most}"
                raise LlmuxdError(Code.TOO_LARGE, message, asked=asked, limit=most)
            scope = Scope.USER if scope is Scope.PROCESS else scope
            raise scope.refusal(what, asked=asked, free=shares.room(client), limit=capacity)

    require("the places for collections", "collections", lambda collection: 1)
    require("the collections' bytes on disk", "collection_disk_bytes", disk_bytes)
