"""Watches a behavior for the reasons why it may not learn, in `learn` and in `doctor`.

A false alarm is a bug. One constant input among many, or a rare reward, is normal. So each check
waits for much evidence, and most end for good at the first sign of health.
"""
