<testsuites name="dlc-matrix" tests="5" failures="0" errors="0">
  <testsuite name="py3.11-six1.16.0" tests="5" failures="0" errors="0" skipped="2" time="varies">
    <properties>
      <property name="python" value="3.11.2" />
      <property name="six" value="1.16.0" />
      <property name="dlc-matrix.status" value="partial" />
      <property name="dlc-matrix.reason" value="deviations" />
      <property name="dlc-matrix.imported" value="six" />
      <property name="dlc-matrix.runtime" value="venv" />
      <property name="dlc-matrix.image" value="/tmp/cache/venvs/6de77ba7f0459b3b" />
    </properties>
    <testcase classname="sample_tests" name="test_trains" time="varies" />
    <testcase classname="sample_tests" name="test_loads_shards" time="varies" />
    <testcase classname="sample_tests" name="test_evaluates" time="varies">
      <skipped message="message" />
    </testcase>
    <testcase classname="dlc-matrix" name="gate[loss &lt;= 0.7]" time="varies" />
    <testcase classname="dlc-matrix" name="deviation[apt]" time="varies">
      <skipped message="message" />
    </testcase>
  </testsuite>
</testsuites>
