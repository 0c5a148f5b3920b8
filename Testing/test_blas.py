import pytest

from shapemc.parallel import one_blas_thread

threadpoolctl = pytest.importorskip("threadpoolctl")


def counts():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["internal_api"] == "openblas"}


def test_blocks_nest_and_give_back_the_users_setting():
    with one_blas_thread():  # loads both libraries
        if not counts():
            pytest.skip("this NumPy has no OpenBLAS")
    with threadpoolctl.threadpool_limits(2):
        with one_blas_thread():
            with one_blas_thread():
                assert counts() == {1}
            assert counts() == {1}
        assert counts() == {2}
