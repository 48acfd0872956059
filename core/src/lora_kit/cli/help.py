"""Help under headings: the commands by job, and a command's options with the usual ones first."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

from lora_kit.common.errors import suggest
from lora_kit.settings import Settings

USUAL = (
    *("eval_split", "epochs", "steps", "batch_size", "lr", "rank", "targets", "max_length", "quantize", "dry_run"),
    *("resume", "overwrite", "adapter", "max_new_tokens", "temperature", "limit", "gpu", "gpus"),
)
OTHERS = "--other-flags"  # hidden: those of a command line that are not ours, as JSON
_JOBS = ("Prepare", "Train", "Use", "Measure", "Share", "Extend")
_FEW = 16  # options, which need no headings


def heading(group: type[Settings], name: str) -> str:
    """Of the group that first declares the option."""
    owner = next(base for base in reversed(group.__mro__) if issubclass(base, Settings) and name in base.options())
    return owner.model_config.get("title") or (owner.__doc__ or "More options").splitlines()[0].rstrip(".")


class CommandsByJob(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] not in self.commands and not args[0].startswith("-"):
            near = suggest(args[0], self.commands)
            ctx.fail(f"No such command {args[0]!r}.{near} If a plugin adds it, install that plugin.")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {job: [] for job in _JOBS}
        for name, command in self.commands.items():
            sections.setdefault(getattr(command, "rich_help_panel", ""), []).append((name, command.help or ""))
        _write(sections, formatter)


class GroupedHelp(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in (parameters := self.get_params(ctx)):
            own = (
                getattr(parameter, "rich_help_panel", None)
                if len(parameters) > _FEW and parameter.name not in USUAL
                else None
            )
            title = "Arguments" if parameter.param_type_name == "argument" else own or "Options"
            if record := parameter.get_help_record(ctx):
                sections.setdefault(title, []).append(record)
        _write(sections, formatter)


def _write(sections: dict[str, list[tuple[str, str]]], formatter: Any) -> None:
    for title, records in sections.items():
        if records:
            with formatter.section(title):
                formatter.write_dl(records)
