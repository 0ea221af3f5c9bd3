"""`Executor`, and what runs behind it in the process that makes the calls.

`python_job` puts each call in the `send_queue`, after the bundle of `own_modules` that it needs.
The session's thread follows the ledger, and has `collector` settle the futures of calls that end.
"""
