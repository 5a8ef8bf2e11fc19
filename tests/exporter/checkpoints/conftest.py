import pytest

from qcompile import api


@pytest.fixture
def built_reports(monkeypatch):
    """Of each graph that is built during the test."""
    reports, build = [], api.build

    def noting(*arguments):
        built = build(*arguments)
        reports.append(built.report)
        return built

    monkeypatch.setattr(api, "build", noting)
    return reports
