"""Commands that end in `-- COMMAND...`, and whose flags may take several values in a row, as in `--files a b`."""

import itertools

import click

_MULTI_VALUE_FLAGS = (
    "--files",
    "--matrix",
    "--pool",
    "--env",
    "-e",
    "--env-from-secret",
    "--volume",
    "--indexes",
    "--item",
    "--after",
    "--after-any",
    "--after-each",
)


class ListFlagsCommand(click.Command):
    """A command that accepts several values after one flag. Its arguments must be `name` and `command`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        has_script = any(
            argument.partition("=")[0] == "--script" for argument in itertools.takewhile("--".__ne__, args)
        )
        if "--" not in args and self._needs_a_command and not has_script:
            self._check_without_dashes(ctx, args)
            return super().parse_args(ctx, args)
        end = args.index("--") if "--" in args else len(args)
        before, flags_added = _repeat_flags(args[:end])
        words = self._positionals(ctx, before)
        if not words and has_script:
            return self._parse_without_name(ctx, before, args[end:])
        if has_script and (len(words) > 1 or words[0] != args[0]):
            raise click.UsageError("put the script's arguments after --, and a name for the job before the flags", ctx)
        if not words and flags_added == 1:
            # The one extra value is the job's name, as in `--after trim align`.
            before = args[:end]
        elif not words and not {"-h", "--help"} & set(before):
            raise click.UsageError("give the job's name first, before the flags", ctx)
        elif len(words) > 1:
            raise click.UsageError(f"{words[1]!r} belongs to no flag; a command goes after --", ctx)
        return super().parse_args(ctx, [*before, *args[end:]])

    def _parse_without_name(self, ctx: click.Context, flags: list[str], rest: list[str]) -> list[str]:
        """An empty name keeps the script's first argument from being taken for the job's name."""
        return super().parse_args(ctx, ["", *flags, *rest])

    @property
    def _needs_a_command(self) -> bool:
        return self.name == "submit"

    def _positionals(self, ctx: click.Context, args: list[str]) -> list[str]:
        """The arguments that are neither flags nor the values of flags."""
        values, _, _ = self.make_parser(ctx).parse_args(list(args))
        name = values.get("name")
        command = values.get("command")
        if not isinstance(name, str):
            return []
        if isinstance(command, tuple):
            return [name, *command]
        return [name]

    def _check_without_dashes(self, ctx: click.Context, args: list[str]) -> None:
        """Without --, the command must come last, and not after a flag that could take its first word as a value."""
        command = self._positionals(ctx, args)[1:]
        start = len(args) - len(command)
        follows_a_list = start >= 2 and args[start - 2] in _MULTI_VALUE_FLAGS and args[start - 2] != "--pool"
        if command and (args[start:] != command or follows_a_list):
            raise click.UsageError("put -- before the command, so that none of its words is taken for a flag's", ctx)


def _repeat_flags(args: list[str]) -> tuple[list[str], int]:
    """Rewrites `--files a b` as `--files a --files b`. Also returns how many flags it added."""
    expanded: list[str] = []
    flag = None
    for position, argument in enumerate(args):
        if argument.startswith("-"):
            name = argument.partition("=")[0]
            flag = name if name in _MULTI_VALUE_FLAGS else None
        elif flag and args[position - 1] != flag:
            expanded.append(flag)
        expanded.append(argument)
    return expanded, len(expanded) - len(args)
