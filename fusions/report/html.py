"""A report as one page that needs no network and no script."""

import jinja2
from rich.filesize import decimal

from fusions.providers.names import short
from fusions.report.data import Report
from fusions.report.text import conversion_lines, totals


def page(report: Report, title: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        short=short, size=decimal, number=lambda n: n if isinstance(n, str) else f"{n:,}"
    )
    before, after = report.before.ops, report.after.ops
    changes = [(op, before.get(op, 0), after.get(op, 0)) for op in {**after, **before}]
    return environment.get_template("page.html").render(
        title=title,
        report=report,
        totals=totals(report),
        converted=list(conversion_lines(report.conversion)),
        gained=sorted((row for row in changes if row[2] > row[1]), key=lambda row: row[1] - row[2]),
        lost=sorted((row for row in changes if row[2] < row[1]), key=lambda row: row[2] - row[1]),
        copies=[copy for copy in report.after.copies if copy.direction != "input"],
        widest=max(1, *(sum(each.owners.values()) for each in (report.before, report.after))),
    )
