"""A variable that is live at the peak, but was last needed before it."""

import ast

from pytest_devmem.analysis.advice.finding import Proposal
from pytest_devmem.analysis.advice.program import Owner, Program
from pytest_devmem.analysis.advice.source import last_line
from pytest_devmem.analysis.trace import Buffer, Change


def last_statement(owner: Owner) -> ast.stmt | None:
    """The last statement that mentions the variable, if all of them follow it in one block."""
    source = owner.source
    siblings = source.siblings(owner.statement)
    later = siblings[siblings.index(owner.statement) + 1 :]
    holders = [
        next((up for up in source.ancestors(mention) if up in later), None)
        for mention in owner.mentions
        if isinstance(mention.ctx, (ast.Load, ast.Store))
    ]
    last = holders[-1] if holders and None not in holders else None
    return last if isinstance(last, ast.stmt) else None


def free_earlier(program: Program, buffer: Buffer) -> Proposal | None:
    owner = program.owner(buffer)
    last = last_statement(owner) if owner else None
    if not owner or not last or isinstance(last, ast.Return):
        return None
    source, name, steps = owner.source, owner.name, program.trace.steps
    deletes = [source.parent[m] for m in owner.mentions if isinstance(m.ctx, ast.Del)]
    movable = [d for d in deletes if isinstance(d, ast.Delete) and len(d.targets) == 1]
    if len(movable) < len(deletes) or not all(map(source.stands_alone, [last, *movable])):
        return None

    changes: list[Change] = []
    assigned, needed = last_line(owner.statement), last_line(last)
    for same in program.by_location[buffer.location]:
        other = program.owner(same)
        if not other or other.statement is not owner.statement:
            continue
        # It would be freed before the first step that is past the last statement.
        for index in range(max([same.step] + [use.step for use in same.uses]) + 1, len(steps)):
            if steps[index].first > same.end:
                break
            line = program.line_in(steps[index], source, owner.function)
            if line is None or not assigned < line <= needed:
                changes += [(steps[index].first, -same.size), (same.end, same.size)]
                break

    used = max(m.lineno for m in owner.mentions if not isinstance(m.ctx, ast.Del))
    after = "" if used == needed else f" after line {needed}"
    text = f"`{name}` is last used at line {used}: {'moving ' * bool(movable)}`del {name}`{after}"
    edits = (
        source.insert(needed + 1, last, f"del {name}"),
        *(source.replace(old, ["pass"] * (len(source.siblings(old)) == 1)) for old in movable),
    )
    return Proposal("free_earlier", source.file, used, text, edits, changes)
