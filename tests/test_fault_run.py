from tests import fault_run


def test_a_short_fault_run_loses_nothing(both_databases, ledger, request):
    if both_databases == "postgresql":
        facts = fault_run.run_on_postgres(request.getfixturevalue("postgres"), calls=700, seed=1)
    else:
        facts = fault_run.run(ledger, calls=700, seed=1)
    assert facts["operations"].keys() == {"settled", "released", "unknown"}
    assert facts["caps reached"] >= 1
