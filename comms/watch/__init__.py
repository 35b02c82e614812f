"""Where a running job's time goes. No time is ever compared with another rank's clock."""
