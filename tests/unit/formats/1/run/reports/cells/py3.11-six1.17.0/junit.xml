<?xml version='1.0' encoding='utf-8'?>
<testsuites name="dlc-matrix" tests="5" failures="1" errors="0">
  <testsuite name="py3.11-six1.17.0" tests="5" failures="1" errors="0" skipped="2" time="0.867">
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
    <testcase classname="sample_tests" name="test_trains" time="0.001" />
    <testcase classname="sample_tests" name="test_loads_shards" time="0.000">
      <failure message="OSError: shard 3 is missing from /data">def test_loads_shards():
        if six.__version__ == "1.17.0":
&gt;           raise OSError("shard 3 is missing from /data")
E           OSError: shard 3 is missing from /data

sample_tests.py:12: OSError</failure>
    </testcase>
    <testcase classname="sample_tests" name="test_evaluates" time="0.000">
      <skipped message="needs the data set" />
    </testcase>
    <testcase classname="dlc-matrix" name="gate[loss &lt;= 0.7]" time="0.000" />
    <testcase classname="dlc-matrix" name="deviation[apt]" time="0.000">
      <skipped message="apt: wanted hello, got none" />
    </testcase>
  </testsuite>
</testsuites>
