"""A pytest plugin: a test that lacks a tool is a reported skip, and a failure when CI=true.

A test says so with a skip whose reason starts with "needs". deploykit's own refusal for want of an emulator counts too.
"""

import os
import re

import pytest

_NO_EMULATOR = re.compile(r"running \S+ code (?:here )?(needs .*)")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    # A failed comparison with that message is a test of the message itself.
    first_line = str(call.excinfo.value).partition("\n")[0] if call.excinfo else ""
    if report.failed and not first_line.startswith("assert") and (refusal := _NO_EMULATOR.search(first_line)):
        report.outcome, report.longrepr = "skipped", (str(item.path), item.location[1] + 1, refusal[1])
    if report.skipped and isinstance(report.longrepr, tuple) and os.environ.get("CI", "").lower() == "true":
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason.startswith("needs ") or _NO_EMULATOR.match(reason):
            report.outcome, report.longrepr = "failed", f"CI must install every tool, but this test {reason}"
    return report
