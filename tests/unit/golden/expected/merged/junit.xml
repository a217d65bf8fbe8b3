<testsuites name="dlc-matrix" tests="10" failures="1" errors="0">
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
    <testcase classname="py3.11-six1.16.0.sample_tests" name="test_trains" time="varies" />
    <testcase classname="py3.11-six1.16.0.sample_tests" name="test_loads_shards" time="varies" />
    <testcase classname="py3.11-six1.16.0.sample_tests" name="test_evaluates" time="varies">
      <skipped message="message" />
    </testcase>
    <testcase classname="py3.11-six1.16.0.dlc-matrix" name="gate[loss &lt;= 0.7]" time="varies" />
    <testcase classname="py3.11-six1.16.0.dlc-matrix" name="deviation[apt]" time="varies">
      <skipped message="message" />
    </testcase>
  </testsuite>
  <testsuite name="py3.11-six1.17.0" tests="5" failures="1" errors="0" skipped="2" time="varies">
    <properties>
      <property name="python" value="3.11.2" />
      <property name="six" value="1.17.0" />
      <property name="dlc-matrix.status" value="failed" />
      <property name="dlc-matrix.reason" value="tests-failed" />
      <property name="dlc-matrix.imported" value="six" />
      <property name="dlc-matrix.runtime" value="venv" />
      <property name="dlc-matrix.ignored-bounds" value="six&lt;1.17 (requirements.txt:1)" />
      <property name="dlc-matrix.image" value="/tmp/cache/venvs/18abfc67a35976bf" />
      <property name="dlc-matrix.diagnosis" value="shard-missing" />
    </properties>
    <testcase classname="py3.11-six1.17.0.sample_tests" name="test_trains" time="varies" />
    <testcase classname="py3.11-six1.17.0.sample_tests" name="test_loads_shards" time="varies">
      <failure message="message">message</failure>
    </testcase>
    <testcase classname="py3.11-six1.17.0.sample_tests" name="test_evaluates" time="varies">
      <skipped message="message" />
    </testcase>
    <testcase classname="py3.11-six1.17.0.dlc-matrix" name="gate[loss &lt;= 0.7]" time="varies" />
    <testcase classname="py3.11-six1.17.0.dlc-matrix" name="deviation[apt]" time="varies">
      <skipped message="message" />
    </testcase>
  </testsuite>
</testsuites>
