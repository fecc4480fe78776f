def pytest_terminal_summary(terminalreporter):
    """Shows the expected failure's message, which pytest would otherwise keep to itself."""
    for report in terminalreporter.stats.get("xfailed", []):
        terminalreporter.write_sep("=", f"a breach: {report.head_line}")
        terminalreporter.write_line(report.longrepr.reprcrash.message)
