"""Limiting OpenBLAS to one thread, checked with threadpoolctl."""

import pytest

from shapemc.parallel import one_blas_thread

threadpoolctl = pytest.importorskip("threadpoolctl")


def openblas_thread_counts():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["internal_api"] == "openblas"}


def test_nested_blocks_use_one_thread_and_restore_the_users_setting():
    with one_blas_thread():  # loads the libraries of both NumPy and SciPy
        if not openblas_thread_counts():
            pytest.skip("this NumPy has no OpenBLAS")
    with threadpoolctl.threadpool_limits(2):
        with one_blas_thread():
            with one_blas_thread():
                assert openblas_thread_counts() == {1}
            assert openblas_thread_counts() == {1}
        assert openblas_thread_counts() == {2}
