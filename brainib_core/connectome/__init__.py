"""From region time series to connectivity and graphs."""
