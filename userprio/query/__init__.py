"""The read side that commands share: report context, filters, aggregation and metrics."""
