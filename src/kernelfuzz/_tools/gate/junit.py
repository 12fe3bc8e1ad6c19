"""The gate's verdict as JUnit XML: a suite for each target and device, a test for each phase."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from kernelfuzz._core.report import Report
from kernelfuzz._report.text import finding_text, printable, summary
from kernelfuzz._tools.gate.verdict import REFUSAL_HINT, Verdict, fixed_in_words, reasons_for_gaps


def _test(suite: Element, name: str, outcome: str = "", message: str = "", body: str = "") -> None:
    # XML has no way to hold most control characters, so they are spelt out.
    test = SubElement(suite, "testcase", classname=suite.attrib["name"], name=printable(name))
    if outcome:
        SubElement(test, outcome, message=printable(message)).text = body


def _add_run(root: Element, report: Report) -> None:
    name = printable(f"{report.name} on {report.environment['device']}")
    suite = SubElement(root, "testsuite", name=name, time=f"{report.seconds:.2f}")
    properties = SubElement(suite, "properties")
    for key, value in {"target": report.target, "seed": report.seed, **report.environment}.items():
        SubElement(properties, "property", name=key, value=printable(value))
    for phase, replayed in (("replay", True), ("fuzz", False)):
        cases = report.replayed if replayed else report.cases - report.replayed
        if found := [finding for finding in report.new_findings if finding.replayed == replayed]:
            causes = "; ".join(f"{finding.kind}: {finding.cause}" for finding in found)
            _test(suite, phase, "failure", causes, "\n\n".join(map(finding_text, found)))
        else:
            _test(suite, phase, "" if cases else "skipped", "it ran no case")
    for finding in (finding for finding in report.findings if finding.known):
        _test(suite, f"known {finding.case}", "skipped", finding.known, finding_text(finding))
    for what, reason in reasons_for_gaps(report):
        _test(suite, f"not checked: {reason}", "skipped", f"{what}: {reason}")
    for error in report.errors + ["interrupted"] * report.interrupted:
        _test(suite, "set-up", "error", error)
    lines = [*map(printable, fixed_in_words(report)), summary(report)]
    lines += [REFUSAL_HINT] if report.refusals else []
    SubElement(suite, "system-out").text = "\n".join(lines)


def junit(verdict: Verdict) -> bytes:
    root = Element("testsuites", name="kernelfuzz")
    for report in verdict.reports:
        _add_run(root, report)
    if verdict.untouched or verdict.error:
        suite = SubElement(root, "testsuite", name="gate")
        for name in verdict.untouched:
            _test(suite, name, "skipped", f"not touched since {verdict.since}")
        if verdict.error:
            _test(suite, "set-up", "error", verdict.error)
    tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
    for element in (root, *root):
        element.attrib |= {key: str(len(element.findall(f".//{tag}"))) for key, tag in tags.items()}
    indent(root)
    xml: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return xml + b"\n"
