<?xml version='1.0' encoding='utf-8'?>
<testsuites name="dlc-matrix" tests="5" failures="0" errors="0">
  <testsuite name="py3.11-six1.16.0" tests="5" failures="0" errors="0" skipped="2" time="0.764">
    <properties>
      <property name="python" value="3.11.2" />
      <property name="six" value="1.16.0" />
      <property name="dlc-matrix.status" value="partial" />
      <property name="dlc-matrix.reason" value="deviations" />
      <property name="dlc-matrix.imported" value="six" />
      <property name="dlc-matrix.runtime" value="venv" />
      <property name="dlc-matrix.image" value="/tmp/cache/venvs/6de77ba7f0459b3b" />
    </properties>
    <testcase classname="sample_tests" name="test_trains" time="0.001" />
    <testcase classname="sample_tests" name="test_loads_shards" time="0.000" />
    <testcase classname="sample_tests" name="test_evaluates" time="0.000">
      <skipped message="needs the data set" />
    </testcase>
    <testcase classname="dlc-matrix" name="gate[loss &lt;= 0.7]" time="0.000" />
    <testcase classname="dlc-matrix" name="deviation[apt]" time="0.000">
      <skipped message="apt: wanted hello, got none" />
    </testcase>
  </testsuite>
</testsuites>
