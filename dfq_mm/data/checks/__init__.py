"""What ``dfq-mm check`` reports and draws."""

from dfq_mm.data.checks.report import CheckReport, check_cases, check_scans

__all__ = ["CheckReport", "check_cases", "check_scans"]
