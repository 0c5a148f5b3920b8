from shapemc.cases.build_folder import locked_output


def test_a_result_that_is_renamed_by_letter_case_is_not_lost(tmp_path):
    for name in ("lung.vtp", "Lung.vtp"):
        with locked_output(tmp_path) as output:
            output.drafts.mkdir()
            (output.drafts / name).write_text("the same bytes")
            assert output.publish(set()) == []
    assert [path.name for path in tmp_path.glob("*.vtp")] == ["Lung.vtp"]
