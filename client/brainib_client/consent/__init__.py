"""What a hospital has agreed to: offers, approvals, the cohorts that they pin, and subjects who withdraw."""
