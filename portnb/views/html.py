"""The report as HTML: a fragment for a cell's output, or a page of its own. Neither needs a script."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from portnb.model import Check, Finding, Report
from portnb.views import diff, images, sharing, wording
from portnb.views.markup import ROOT_CLASSES, div, escape, fold, prose, style

MOST_FIGURES = 3  # graphs in one report; the panel draws the others when asked
_LONGEST_ERROR = 300
_OUTCOMES = {"matched": ("good", "✓"), "differed": ("bad", "✗"), "not checked": ("plain", "–")}
_TONES = {"failed": "bad", "offered": "wait", "warned": "wait", "repaired": "good", "clean": "good"}
# The clipboard belongs to the browser. Plain HTTP and some frames lack its API; there the older command serves.
_COPY = (
    "const button=this,label=this.dataset.label??=this.textContent,"
    "code=this.closest('.portnb').querySelectorAll('.pn-source')[this.dataset.index].textContent;"
    "const say=text=>{button.textContent=text;setTimeout(()=>button.textContent=label,2000)};"
    "const older=()=>{const area=document.createElement('textarea');area.value=code;button.after(area);"
    "area.select();const done=document.execCommand('copy');area.remove();"
    "say(done?'Copied':'Blocked: select the code above')};"
    "navigator.clipboard?navigator.clipboard.writeText(code).then(()=>say('Copied'),older):older()"
)
_PAGE_STYLE = (
    ":root{color-scheme:light dark}"
    "body{max-width:64rem;margin:2rem auto;padding:0 .75rem;font:14px/1.5 system-ui,sans-serif}"
    "h1{font-size:1.4rem}h2{font:600 .85rem ui-monospace,monospace;opacity:.7;margin:1.5rem 0 .3rem}"
)


def render(report: Report) -> str:
    """A fragment with its own CSS. A cell with nothing to fix gets one line."""
    bare = report.status == "clean" and not report.checks and not report.notes
    return _report(report) if bare else style() + _report(report, with_code=True)


class ShareableReport(Report):
    """What `portnb.last_report()` gives."""

    def to_html(self) -> str:
        """The report as one self-contained page."""
        return page([self])


def page(reports: Iterable[Report], closing: str = "") -> str:
    """One page that loads nothing from elsewhere. `closing` is HTML for its end."""
    sections = "".join(
        (f"<h2>In [{report.cell}]</h2>" if report.cell is not None else "") + _report(report)
        for report in map(sharing.shareable, reports)
    )
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1"><title>portnb report</title>'
        f"<style>{_PAGE_STYLE}</style>{style()}</head>"
        f"<body><h1>portnb report</h1>{sections + closing or '<p>No cell was ported.</p>'}</body></html>\n"
    )


def _report(report: Report, with_code: bool = False) -> str:
    if report.status == "clean" and not wording.differs(report):
        return f'<div class="{ROOT_CLASSES}">{_clean(report)}</div>'
    tone = "bad" if wording.differs(report) else _TONES[report.status]
    parts = (
        _header(report),
        _error(report.error),
        *_findings(report),
        _changes(report),
        div("section", _graphs(report)),
        _steps(report),
        div("section", _checks(report.checks)),
        div("section", _notes(report.notes)),
        div("section", _keeping(report) if with_code else ""),
    )
    return f'<div class="{ROOT_CLASSES} pn-card pn-{tone}">{"".join(parts)}</div>'


def _clean(report: Report) -> str:
    line = f'<span style="opacity:0.75"><b>portnb</b>: {prose(wording.clean_line(report))}</span>'
    if report.checks:
        line = fold(f"{line} Checks: {wording.tally(report.checks)}.", _check_rows(report.checks))
    return line + _notes(report.notes)


def _pill(tone: str, text: str) -> str:
    return f'<b class="pn-pill pn-{tone}">{text}</b>'


def _header(report: Report) -> str:
    headline = wording.headline(report)
    top = f'<b class="pn-brand">portnb</b> <b class="pn-headline">{headline[0].upper()}{headline[1:]}</b>'
    if wording.names_device(report):
        top += f' <span class="pn-device">Device <code>{escape(report.device)}</code></span>'
    return div("header", div("row", top) + div("muted", prose(report.device_note)))


def _error(error: str) -> str:
    if not error:
        return ""
    first = error.strip().partition("\n")[0][:_LONGEST_ERROR]
    whole = f"<pre>{escape(error)}</pre>"
    return div("error", whole if first == error.strip() else fold(f"{escape(first)} …", whole))


def _findings(report: Report) -> list[str]:
    sections = []
    said: set[str] = set()
    for number, group in enumerate(wording.groups(report), 1):
        title = (
            f'<span class="pn-number">{number}</span> <b class="pn-title">{prose(group[0].title)}</b> '
            f'<span class="pn-place">{escape(wording.places(group))}</span> '
            f'<small class="pn-rule"><i>{escape(group[0].rule)}</i></small>'
        )
        body = div("cause", prose(wording.cause(group))) + _fix(group, said)
        sections.append(
            f'<div class="pn-section" style="margin-top:8px">{div("row", title)}{div("body", body)}</div>'
        )
    return sections


def _fix(group: Sequence[Finding], said: set[str]) -> str:
    if group[0].fix is None:
        return ""
    state = _pill("good", "✓ Applied") if group[0].fix.applied else _pill("wait", "Offered")
    lines = div("fix", f"{state} {prose(wording.summary(group))}")
    for label, reason in wording.reasons(group, said):
        lines += div("aside", f"<b>{label}:</b> {prose(reason)}")
    return lines + diff.render(wording.offered_diff(group))


def _changes(report: Report) -> str:
    changes = diff.render(wording.net_diff(report))
    return div("section", changes and f'<b class="pn-title">What changed</b>{changes}')


def _graphs(report: Report) -> str:
    folds, is_alone = [], len(wording.groups(report)) == 1
    for index, (graphs, numbers) in enumerate(wording.graphs(report)):
        whose = "" if is_alone else f" of finding{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
        if index < MOST_FIGURES:
            folds.append(
                fold(f"The graph{whose}, before and after", images.comparison(graphs), shown=not index)
            )
        else:
            folds.append(div("muted", f"The graph{whose} is left out: a report holds {MOST_FIGURES}."))
    return "".join(folds)


def _steps(report: Report) -> str:
    if not report.steps:
        return ""
    counts = "".join(
        div("aside", f"<b>{label}:</b> {text}") for label, text in wording.step_counts(report.steps)
    )
    plot = images.steps(report.steps) if len(report.steps) > 1 else ""
    return div("section", fold("Time for each step", counts + plot, shown=True))


def _checks(checks: Sequence[Check]) -> str:
    return fold(f"Checks: {wording.tally(checks)}", _check_rows(checks), shown=True) if checks else ""


def _check_rows(checks: Sequence[Check]) -> str:
    rows = []
    for check in checks:
        tone, sign = _OUTCOMES[check.outcome]
        text = f'<span>{prose(check.item)} <span class="pn-muted">{prose(check.detail)}</span></span>'
        rows.append(div("check", f"{_pill(tone, f'{sign} {check.outcome}')} {text}"))
    return "".join(rows)


def _notes(notes: Sequence[str]) -> str:
    return "".join(div("aside", f"<b>Note:</b> {prose(note)}") for note in notes)


def _keeping(report: Report) -> str:
    """The ported code, which can be copied with no kernel, and what to do next."""
    cells = wording.ported_cells(report)
    blocks = "".join(
        div("code", div("unit", escape(name)) + f'<pre class="pn-source">{escape(source)}</pre>')
        for name, source in cells
    )
    buttons = "".join(
        f'<button type="button" data-index="{index}" onclick="{escape(_COPY)}">'
        f"Copy {escape(name) if len(cells) > 1 or report.earlier or report.files else 'the ported code'}</button>"
        for index, (name, _) in enumerate(cells)
    )
    code = fold(f"The ported code ({wording.count(len(cells), 'cell')})", blocks) if cells else ""
    return code + div("copy", buttons) + div("aside", prose(wording.next_step(report, buttons=True)))
