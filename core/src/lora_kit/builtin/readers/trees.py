"""Message trees, in which a message can have several replies: a chat for each path from the root to a leaf."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from reprlib import repr as brief
from typing import Any

from lora_kit.builtin.readers.fields import is_blank
from lora_kit.readers import Row, RowError, normal_name

_IDS = ("message_id", "id")
_DELETED = (
    "{count} messages of trees are marked as deleted, and are not trained on, first {example}. "
    "--ignore-columns deleted keeps them."
)
_UNANSWERED = (
    "{count} branches of message trees add no answer, and are left out, first {example}. Add a reply to use one."
)


@dataclasses.dataclass
class _Node:
    row: Row
    fields: dict[str, Any]
    replies: list["_Node"] = dataclasses.field(default_factory=list)
    is_used: bool = False


def join_trees(rows: Iterable[Row | RowError]) -> Iterator[Row | RowError]:
    """Other rows pass through. Messages that name a parent are held until the end, since they come in any order."""
    nodes: dict[str, _Node] = {}
    for row in rows:
        if isinstance(row, RowError):
            yield row
        elif "role" in row.fields and (key := _id(row.fields, _IDS)) and _is_linked(row.fields):
            if key in nodes:
                yield RowError(
                    f"{row.where}: the message id {brief(key)} is also that of {nodes[key].row.where}. Change one."
                )
            nodes.setdefault(key, _Node(row, row.fields))
        elif root := next((each for each in (row.fields.get("prompt"), row.fields) if _has_replies(each)), None):
            yield from _paths(_nested(row, root))
        else:
            yield row
    roots = []
    for node in nodes.values():
        if not (parent := _id(node.fields, ("parent_id",))):
            roots.append(node)
        elif parent in nodes:
            nodes[parent].replies.append(node)
    for top in roots:
        yield from _paths(top)
    for node in nodes.values():
        if not node.is_used:
            yield RowError(f"{node.row.where}: its parent_id leads to no first message. Add the missing messages.")


def _id(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    given = next((fields[name] for name in names if not is_blank(fields.get(name))), None)
    return None if given is None else re.sub(r"^(\d+)\.0$", r"\1", str(given))  # pandas writes 7 as 7.0 beside gaps


def _is_linked(fields: dict[str, Any]) -> bool:
    """A root can lack `parent_id` altogether."""
    return ("parent_id" in fields or "message_id" in fields) and ("text" in fields or "content" in fields)


def _has_replies(value: object) -> bool:
    return isinstance(value, dict) and "role" in value and isinstance(value.get("replies"), list)


def _nested(row: Row, message: Any) -> _Node:
    fields = message if isinstance(message, dict) else {"content": message}
    replies = fields.get("replies")
    return _Node(row, fields, [_nested(row, reply) for reply in replies] if isinstance(replies, list) else [])


def _paths(root: _Node) -> Iterator[Row]:
    """An answer that lies on several paths is trained on in the first."""
    path: list[_Node] = []
    pending, is_branch = [(root, 0)], False
    while pending:
        node, depth = pending.pop()
        path[depth:] = [node]
        pending += [(reply, depth + 1) for reply in reversed(node.replies)]
        if node.replies:
            continue
        answers = [each for each in path if normal_name(each.fields.get("role")) not in ("prompter", "user", "system")]
        if answers and all(each.is_used for each in answers):
            node.row.note(_UNANSWERED, once=False)
        else:
            chat = {"messages": list(map(_message, path))}
            yield dataclasses.replace(node.row, fields=chat, mapped=frozenset(), is_branch=is_branch)
            is_branch = True
        for each in path:
            each.is_used = True


def _message(node: _Node) -> dict[str, Any]:
    message = {key: value for key, value in node.fields.items() if key not in ("replies", "labels", "emojis")}
    is_deleted = normal_name(message.get("deleted")) == "true" and "deleted" not in node.row.ignored
    if is_deleted and not node.is_used:
        node.row.note(_DELETED, once=False)
    return message | {"weight": 0} if node.is_used or is_deleted else message
