import rewriter
from rewriter.engine.rule import Example


def test_for_export_the_conversion_of_a_layer_has_a_plain_form():
    source = Example("return self.dense.to(x.dtype)(x)", "self.dense = nn.Linear(4, 4)").source()
    findings = rewriter.rewrite_source(source, target="export", plain=True).findings
    assert [(f.rule, f.status, f.tier) for f in findings] == [("idle-conversion", "fixed", "plain")]
