"""``report.html``: what was checked, on one page that needs no network."""
