"""``report.html``, its figures and its tables. They are made from a finished run's folder alone."""
